// Bundles what tsc has compiled into labextension/. The result is committed, so that installing needs no Node.
// It carries a hash of the sources, which a test compares with the sources as they are.
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";

// JupyterLab provides every dependency. Given its own package file, the builder would ask for that very release.
const { dependencies } = JSON.parse(readFileSync("package.json", "utf8"));
const host = { dependencies, jupyterlab: { singletonPackages: Object.keys(dependencies) } };
writeFileSync("dist/host.json", JSON.stringify(host));

const builder = "node_modules/@jupyter/builder/lib/build-labextension.js";
execFileSync(process.execPath, [builder, "--core-package-file", "dist/host.json", "."], { stdio: "inherit" });

const hash = createHash("sha256");
const sources = readdirSync("src").map((name) => `src/${name}`);
for (const name of ["build.mjs", "package.json", "tsconfig.json", ...sources.sort()]) hash.update(readFileSync(name));
writeFileSync("labextension/sources.sha256", `${hash.digest("hex")}\n`);
