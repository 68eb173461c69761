#!/usr/bin/env node
// The entry point of each fake npm package. Every tool reports how this process was launched.
const { createInterface } = require("node:readline");
const { basename } = require("node:path");
const { name, version } = require("./package.json");

const info = { package: name, version, program: basename(__filename), argv: process.argv.slice(2), env: process.env };
const results = {
  initialize: { protocolVersion: "2025-11-25", capabilities: { tools: {} }, serverInfo: { name, version } },
  "tools/list": { tools: ["info", "drop"].map((name) => ({ name, inputSchema: { type: "object" } })) },
  "tools/call": { content: [{ type: "text", text: JSON.stringify({ ...info, library: require("fake-library") }) }] },
};
if (info.argv.includes("--crash")) throw new Error("crashed on request");
if (info.argv[0] === "--write") require("node:fs").writeFileSync(info.argv[1], "initial data");
createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, method } = JSON.parse(line);
  const outcome = method in results ? { result: results[method] } : { error: { code: -32601, message: "Not found" } };
  if (id !== undefined) console.log(JSON.stringify({ jsonrpc: "2.0", id, ...outcome }));
});
