# Amazon Bedrock. Needs the `bedrock` extra. Credentials are found as the AWS CLI finds them.

llm:
  class: llama_index.llms.bedrock_converse.BedrockConverse
  model: us.anthropic.claude-sonnet-5-5
  options:
    region_name: ${AWS_REGION:-us-east-1}
