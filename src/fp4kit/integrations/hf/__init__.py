"""All that needs transformers. `import fp4kit` never imports it."""

from ...core import extras

extras.require("models", "transformers", "working with models")
