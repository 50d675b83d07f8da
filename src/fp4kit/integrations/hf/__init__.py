"""All the code that needs transformers. `import fp4kit` never imports this package."""

from ...core import extras

extras.require("models", "transformers", "working with models")
