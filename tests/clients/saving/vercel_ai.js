// The Vercel AI SDK refunds an order, and saves `response.messages`.
import { writeFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const [proxy, model, folder] = process.argv.slice(2);
const result = await generateText({
  model: createAnthropic({ baseURL: `${proxy}/v1` })(model),
  prompt: "Refund A1.",
  maxOutputTokens: 4096,
  tools: {
    get_order: tool({
      inputSchema: z.object({ order: z.string() }),
      execute: () => ({ card: "visa", total: 19.9 }),
    }),
    refund: tool({
      inputSchema: z.object({ order: z.string(), card: z.string() }),
      execute: () => "Done.",
    }),
  },
  stopWhen: stepCountIs(10),
});
writeFileSync(`${folder}/messages.json`, JSON.stringify(result.response.messages));
