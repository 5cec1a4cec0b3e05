// The shop of shop.py, with what is natural in JavaScript.
import { z } from "zod";

export const MODEL = "claude-sonnet-4-6";
export const PROMPT = "Please refund my orders.";
const REFUNDED = { A7: [], B8: [19.99], C9: [19.99, 20] };
const order = z.object({ order_id: z.string() });

function verify({ pin }) {
  if (pin !== "1234") throw new Error("wrong PIN");
  return "verified";
}

export const TOOLS = {
  verify: [z.object({ pin: z.string() }), verify],
  get_order: [order, ({ order_id }) => ({ id: order_id, card: "visa", total: 59.98, on: new Date("2026-12-01") })],
  list_refunds: [order, ({ order_id }) => REFUNDED[order_id].map((amount) => ({ amount }))],
  refund: [order.extend({ card: z.string(), amount: z.number() }), ({ amount }) => ({ refunded: amount })],
};

export const SERVER = { command: process.env.SHOP_PYTHON, args: [process.env.SHOP_SERVER] };
