import { defineConfig } from "eslint/config";
import typescript from "typescript-eslint";

export default defineConfig(
  { ignores: ["dist", "gen"] },
  {
    files: ["*.ts"],
    extends: [typescript.configs.strictTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
  },
  // The Restate service in tests/peers.
  {
    files: ["*.cjs"],
    extends: [typescript.configs.strict],
    rules: { "@typescript-eslint/no-require-imports": "off" },
  },
);
