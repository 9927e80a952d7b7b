"""The HTTP server: SGLang's native routes and OpenAI's."""
