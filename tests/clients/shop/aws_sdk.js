// This SDK has no tool loop. The app's own sends an error as JSON, and does not mark it.
import { BedrockRuntimeClient, InvokeModelCommand } from "@aws-sdk/client-bedrock-runtime";
import { NodeHttpHandler } from "@smithy/node-http-handler";
import { z } from "zod";
import { PROMPT, TOOLS } from "./shop.js";

const client = new BedrockRuntimeClient({ endpoint: process.argv[2], requestHandler: new NodeHttpHandler() });
const tools = Object.entries(TOOLS).map(([name, [schema]]) => ({ name, input_schema: z.toJSONSchema(schema) }));

function run({ name, input }) {
  try {
    return TOOLS[name][1](input);
  } catch (error) {
    return { error: error.message };
  }
}

const messages = [];
for (let content = PROMPT; content.length; ) {
  messages.push({ role: "user", content });
  const body = JSON.stringify({ anthropic_version: "bedrock-2023-05-31", max_tokens: 4096, tools, messages });
  const command = new InvokeModelCommand({ modelId: process.env.BEDROCK_MODEL, contentType: "application/json", body });
  const reply = JSON.parse(new TextDecoder().decode((await client.send(command)).body)).content;
  messages.push({ role: "assistant", content: reply });
  content = reply
    .filter((block) => block.type === "tool_use")
    .map((call) => ({ type: "tool_result", tool_use_id: call.id, content: JSON.stringify(run(call)) }));
}
