"""OpenAI's request and response bodies over the front end. It knows no HTTP, so batch jobs use it too."""
