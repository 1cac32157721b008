# The main settings, at their defaults. Every key is optional; docs/configuration.md lists all.
# ${VAR} and ${VAR:-default} work in any value.

llm:                      # `llm: null` runs memory alone: no replies, summaries or facts
  model: gpt-6-luna
  base_url: null          # any OpenAI-compatible server; else OPENAI_BASE_URL
  api_key: null           # else OPENAI_API_KEY

system_prompt: You are a helpful assistant.

store:
  type: file              # simple | file | redis | postgres
  path: .llamamem         # a folder
  ttl: null               # such as 90d: idle sessions expire

window:
  token_limit: 3000       # the session's summary and its recent turns
  max_turns: null

recall:
  enabled: true
  token_limit: 1000       # all that is recalled, with its labels: facts, summaries, passages

summaries:
  enabled: true

facts:
  enabled: true
  max_facts: 5
