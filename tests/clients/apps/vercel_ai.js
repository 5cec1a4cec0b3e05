// The Vercel AI SDK. It echoes a call's input as the schema parsed it, with defaults filled in.
import { createAnthropic } from "@ai-sdk/anthropic";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";
import { DESCRIPTION, SYSTEM, lookup, serve } from "./harness.js";

const inputSchema = z.object({ order: z.string(), limit: z.number().default(10) });

await serve(async ({ proxy, model, stream, options, prompts }) => {
  const anthropic = createAnthropic({
    baseURL: `${proxy}/v1`,
    headers: { "x-think-policy": "retail" },
  });
  const [answers, messages] = [[], []];
  for (const content of prompts) {
    messages.push({ role: "user", content });
    const result = await (stream ? streamText : generateText)({
      model: anthropic(model),
      system: SYSTEM,
      messages,
      maxOutputTokens: 4096,
      tools: { lookup: tool({ description: DESCRIPTION, inputSchema, execute: lookup }) },
      stopWhen: stepCountIs(10),
      providerOptions: { anthropic: options },
    });
    answers.push(await result.text);
    messages.push(...(await result.response).messages);
  }
  return [answers, messages];
});
