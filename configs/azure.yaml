# Azure OpenAI. Needs the `azure` extra.

llm:
  class: llama_index.llms.azure_openai.AzureOpenAI
  model: gpt-6-luna
  base_url: ${AZURE_OPENAI_ENDPOINT}   # https://NAME.openai.azure.com
  api_key: ${AZURE_OPENAI_API_KEY}
  options:
    engine: ${AZURE_OPENAI_DEPLOYMENT:-gpt-6-luna}
    api_version: "2024-10-21"
