// Runs every suite in one process, so that they share a browser and a server.

import "./deployment.test.js";
import "./inbox.test.js";
import "./operations.test.js";
import "./overview.test.js";
import "./run-list.test.js";
import "./run-states.test.js";
import "./runs.test.js";
import "./sign-in.test.js";
