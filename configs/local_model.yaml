# A model of your own behind an OpenAI-compatible server (llama.cpp, vLLM, Ollama).
# Embeddings are local as well, so no text leaves the machine.

llm:
  model: llama3.2
  base_url: ${LOCAL_MODEL_URL:-http://127.0.0.1:11434/v1}
  function_calling: false   # tools then go through ReAct prompts
  timeout: 5m

window:
  token_limit: 1500         # small models have small contexts

recall:
  token_limit: 500

summaries:
  concurrency: 1            # a local server answers one call at a time

facts:
  concurrency: 1
