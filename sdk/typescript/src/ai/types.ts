/** The types of the AI SDK's provider specification, which `ai` does not export by name. */

import type { wrapLanguageModel } from "ai";

export type ProviderModel = ReturnType<typeof wrapLanguageModel>;
export type CallOptions = Parameters<ProviderModel["doGenerate"]>[0];
export type GenerateResult = Awaited<ReturnType<ProviderModel["doGenerate"]>>;
export type PromptMessage = CallOptions["prompt"][number];
export type PromptPart = Exclude<PromptMessage["content"], string>[number];
