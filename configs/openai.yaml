# OpenAI. With OPENAI_API_KEY set, no config is needed at all.

llm:
  model: gpt-6-luna
  api_key: ${OPENAI_API_KEY}
  options: {}               # further fields of the request
