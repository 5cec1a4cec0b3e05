// What the JavaScript apps share. The protocol is that of harness.py.
import { createInterface } from "node:readline";

export const SYSTEM = "You look after orders.";
export const DESCRIPTION = "Find an order.";
let orders = [];

export function lookup({ order }) {
  orders.push(order);
  return "found";
}

export async function serve(converse) {
  console.log = console.info = console.error;
  for await (const line of createInterface({ input: process.stdin })) {
    orders = [];
    const result = await converse(JSON.parse(line)).then(
      ([answers, history]) => ({ answers, orders, history: JSON.stringify(history) }),
      (error) => ({ error: String(error.stack) }),
    );
    process.stdout.write(JSON.stringify(result) + "\n");
  }
}
