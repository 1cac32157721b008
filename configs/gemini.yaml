# Gemini. Needs the `gemini` extra.

llm:
  class: llama_index.llms.google_genai.GoogleGenAI
  model: gemini-3.7-flash
  api_key: ${GOOGLE_API_KEY}
  max_tokens: 8192
  options:
    context_window: 1000000 # with both limits given, starting up makes no call to Google
