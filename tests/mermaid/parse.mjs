// Prints "ok" or "rejected" for each file, as Mermaid's own parser finds it.
import { readFileSync } from "node:fs";
import { JSDOM } from "jsdom";

globalThis.window = new JSDOM("").window; // Mermaid sanitizes labels, which needs a DOM
globalThis.document = window.document;
const { default: mermaid } = await import("mermaid");
for (const path of process.argv.slice(2)) {
  const parsed = await mermaid.parse(readFileSync(path, "utf8")).catch(error => console.error(error.message));
  console.log(parsed ? "ok" : "rejected");
}
