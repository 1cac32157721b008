# Claude. Needs the `anthropic` extra.

llm:
  class: llama_index.llms.anthropic.Anthropic
  model: claude-sonnet-5-6
  api_key: ${ANTHROPIC_API_KEY}
  options: {}               # further arguments for the class

summaries:
  model: claude-haiku-5-5   # a cheaper one for the background work

facts:
  model: claude-haiku-5-5
