/** Finds the package that has this platform's native module and `runlog` executable. */

import { createRequire } from "node:module";
import { dirname, join } from "node:path";

export function findPlatformFile(fileName: "runlog" | "runlog.node"): string {
  const packageName = `runlog-${process.platform}-${process.arch}`;
  try {
    const manifest = createRequire(import.meta.url).resolve(`${packageName}/package.json`);
    return join(dirname(manifest), fileName);
  } catch (cause) {
    throw new Error(
      `the package ${packageName} is not installed: runlog needs Linux with glibc or macOS, ` +
        "on x64 or arm64, and an installation without --omit=optional",
      { cause },
    );
  }
}
