// The TypeScript SDK: a tool loop of the app's own, or the tool runner on a thread.
import Anthropic from "@anthropic-ai/sdk";
import { betaZodTool } from "@anthropic-ai/sdk/helpers/beta/zod";
import { z } from "zod";
import { DESCRIPTION, SYSTEM, lookup, serve } from "./harness.js";

const inputSchema = z.object({ order: z.string(), limit: z.number().default(10) });
const tool = { name: "lookup", description: DESCRIPTION };

function connect(proxy) {
  const client = new Anthropic({
    baseURL: proxy,
    defaultHeaders: { "x-think-policy": "retail" },
  });
  return client;
}

const blocks = (message, type) => message.content.filter((block) => block.type === type);
const words = (message) => blocks(message, "text")[0].text;

async function loop({ proxy, model, stream, options, prompts }) {
  const [client, answers, messages] = [connect(proxy), [], []];
  const tools = [{ ...tool, input_schema: z.toJSONSchema(inputSchema) }];
  const request = { model, max_tokens: 4096, system: SYSTEM, tools, messages, ...options };
  for (let content of prompts) {
    let message;
    while (content.length) {
      messages.push({ role: "user", content });
      message = await (stream
        ? client.messages.stream(request).finalMessage()
        : client.messages.create(request));
      messages.push({ role: "assistant", content: message.content });
      content = blocks(message, "tool_use").map((call) => ({
        type: "tool_result",
        tool_use_id: call.id,
        content: lookup(call.input),
      }));
    }
    answers.push(words(message));
  }
  return [answers, messages];
}

async function runner({ proxy, model, stream, options, prompts }) {
  const tools = [betaZodTool({ ...tool, inputSchema, run: lookup })];
  const request = { model, max_tokens: 4096, system: SYSTEM, tools, ...options };
  const [thread, answers] = [connect(proxy).beta.messages.thread(request), []];
  for (const content of prompts) {
    thread.append({ role: "user", content });
    answers.push(words(await thread.toolRunner({ stream }).runUntilDone()));
  }
  return [answers, thread.messages];
}

await serve({ loop, runner }[process.argv[2]]);
