// Builds the viewer into the Python package. The result is committed, so that installing needs no Node.
// Each file starts with a hash of the sources, which a test compares with the sources as they are.
import { createHash } from "node:crypto";
import { readdirSync, readFileSync } from "node:fs";
import { build } from "esbuild";

const hash = createHash("sha256");
for (const name of readdirSync("src", { recursive: true }).sort()) {
  if (/\.(ts|css)$/.test(name)) hash.update(readFileSync(`src/${name}`));
}
const banner = `/* Built from extensions/viewer by \`make viewer\`. Sources: ${hash.digest("hex")} */`;

await build({
  entryPoints: { viewer: "src/index.ts" },
  outdir: "../../workbench/views/static",
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  banner: { js: banner, css: banner },
});
