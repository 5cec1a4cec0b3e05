import Anthropic from "@anthropic-ai/sdk";
import { mcpTool } from "@anthropic-ai/sdk/helpers/beta/mcp";
import { betaZodTool } from "@anthropic-ai/sdk/helpers/beta/zod";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { MODEL, PROMPT, SERVER, TOOLS } from "./shop.js";

const [proxy, way] = process.argv.slice(2);
const server = way === "mcp" && new Client({ name: "shop", version: "1" });
if (server) await server.connect(new StdioClientTransport(SERVER));
const tools = server
  ? (await server.listTools()).tools.map((tool) => mcpTool(tool, server))
  : Object.entries(TOOLS).map(([name, [inputSchema, run]]) =>
      betaZodTool({ name, description: name, inputSchema, run: (input) => JSON.stringify(run(input)) }),
    );
const messages = [{ role: "user", content: PROMPT }];
const client = new Anthropic({ baseURL: proxy });
await client.beta.messages.toolRunner({ model: MODEL, max_tokens: 4096, tools, messages }).runUntilDone();
if (server) await server.close();
