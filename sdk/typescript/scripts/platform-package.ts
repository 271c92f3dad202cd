// Writes the package with this platform's native module and executable:
// `node platform-package.ts BUILD_DIRECTORY PARENT_DIRECTORY`. Prints its directory.

import { copyFileSync, mkdirSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import manifest from "../package.json" with { type: "json" };

const [buildDirectory, parentDirectory] = process.argv.slice(2);
const { platform, arch } = process;
const name = `runlog-${platform}-${arch}`;
const directory = join(parentDirectory, name);
const library = `librunlog_node.${platform === "darwin" ? "dylib" : "so"}`;

rmSync(directory, { recursive: true, force: true });
mkdirSync(directory, { recursive: true });
copyFileSync(join(buildDirectory, library), join(directory, "runlog.node"));
copyFileSync(join(buildDirectory, "runlog"), join(directory, "runlog"));
copyFileSync(join(import.meta.dirname, "../LICENSE"), join(directory, "LICENSE"));
const fields = {
  name,
  version: manifest.version,
  description: `The native module and the executable of runlog for ${platform} on ${arch}`,
  license: manifest.license,
  os: [platform],
  cpu: [arch],
  libc: platform === "linux" ? ["glibc"] : undefined,
  preferUnplugged: true,
  // pnpm and Yarn keep the executable bit only of such files.
  bin: { "runlog-native": "runlog" },
};
writeFileSync(join(directory, "package.json"), JSON.stringify(fields, null, 2));
console.log(directory);
