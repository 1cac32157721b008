# Ollama, through its own API, which lets you set the context size. Needs the `ollama` extra.

llm:
  class: llama_index.llms.ollama.Ollama
  model: qwen3
  base_url: ${OLLAMA_URL:-http://127.0.0.1:11434}
  timeout: 5m
  options:
    context_window: 16384

summaries:
  concurrency: 1            # a local server answers one call at a time

facts:
  concurrency: 1
