"""What TileLang's programs import beside the language and the runtime."""
