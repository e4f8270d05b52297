"""`slmzoo serve`: OpenAI's API and a web UI, with continuous batching."""
