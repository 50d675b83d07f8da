"""All that needs transformers. `import fp4kit` never imports it."""

try:
    import transformers as transformers
except ModuleNotFoundError as error:
    raise ImportError(f'{error}; in fp4kit\'s folder, run: pip install ".[models]"') from error
