#!/usr/bin/env node
/** `npx runlog`: replaces this process with the executable. */

import { findPlatformFile } from "./platform.ts";

const executable = findPlatformFile("runlog");
process.execve?.(executable, ["runlog", ...process.argv.slice(2)], process.env);
