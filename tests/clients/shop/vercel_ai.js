import { createAnthropic } from "@ai-sdk/anthropic";
import { createMCPClient } from "@ai-sdk/mcp";
import { Experimental_StdioMCPTransport as Stdio } from "@ai-sdk/mcp/mcp-stdio";
import { generateText, stepCountIs, tool } from "ai";
import { MODEL, PROMPT, SERVER, TOOLS } from "./shop.js";

const [proxy, way] = process.argv.slice(2);
const server = way === "mcp" && (await createMCPClient({ transport: new Stdio(SERVER) }));
const own = Object.entries(TOOLS).map(([name, [inputSchema, execute]]) => [name, tool({ inputSchema, execute })]);
await generateText({
  model: createAnthropic({ baseURL: `${proxy}/v1` })(MODEL),
  prompt: PROMPT,
  maxOutputTokens: 4096,
  tools: server ? await server.tools() : Object.fromEntries(own),
  stopWhen: stepCountIs(20),
});
if (server) await server.close();
