// The messages of proto/runlog/v1 that the console reads, in the server's JSON encoding.

export interface Ledger {
  steps: number;
  tokens: number;
  cost: number;
}

export interface Budget {
  max_steps?: number;
  max_tokens?: number;
  max_cost?: number;
  deadline_s?: number;
}

export interface Run {
  run_id: string;
  agent: string;
  status: string;
  ledger: Ledger;
  budget: Budget;
  started_at: string;
  ended_at?: string;
  next_seq: number;
  parent_run_id: string;
  paused: boolean;
  pause_reason: string;
  user: string;
  labels: Record<string, string>;
  error_type: string;
  priority: string;
  waiting_for: Wait[];
  retry_of: string;
  retried_by: string;
  failed_items: number;
}

export interface Wait {
  kind: string;
  name: string;
  count: number;
}

export interface RunFilter {
  status: string;
  agent: string;
  user: string;
  labels: Record<string, string>;
  error_type: string;
  since?: string;
  until?: string;
  roots_only: boolean;
}

export interface BulkOperation {
  operation_id: string;
  action: string;
  dry_run: boolean;
  started_at: string;
  ended_at?: string;
  applied_runs: number;
  failed_runs: number;
  run_ids: string[];
  failures: { run_id: string; message: string }[];
}

export interface UsageRow extends Ledger {
  day?: string;
  agent?: string;
  model?: string;
  user?: string;
}

export interface OutcomeRow {
  day?: string;
  agent?: string;
  runs: Record<string, number>;
  latency?: { p50_ms: number; p95_ms: number; p99_ms: number };
}

export interface RateUsage {
  limit_per_min: number;
  used: number;
}

export interface RateLimit {
  kind: string;
  name: string;
  model: string;
  tenant: string;
  requests?: RateUsage;
  tokens?: RateUsage;
  throttled: boolean;
  paused_ms: number;
}

export interface Preview {
  request: string;
  attempt: number;
  kind: string;
  offset: number;
  text: string;
}

export interface LogEvent {
  id: string;
  type: string;
  source: string;
  run_id: string;
  seq: number;
  time: string;
  data: any;
  claimed: boolean;
  causation_id: string;
}

export interface Approval {
  run_id: string;
  call_id: string;
  name: string;
  /** Null if they are over 1 MiB. */
  arguments: unknown;
  seq: number;
  requested_at: string;
  expires_at?: string;
  reason: string;
  agent: string;
  user: string;
}

export interface Question {
  run_id: string;
  call_id: string;
  question: string;
  choices: string[];
  seq: number;
  asked_at: string;
  expires_at?: string;
  agent: string;
  user: string;
}

export interface UnresolvedCall extends Omit<Approval, "expires_at" | "reason"> {
  idempotency_key: string;
}

/** Something that waits for a person. The inbox is ordered by `time`. */
export type InboxItem = { time: string | undefined } & (
  | (Approval & { kind: "approval" })
  | (Question & { kind: "question" })
  | (UnresolvedCall & { kind: "unresolved" })
  | (Run & { kind: "budget" })
  | (Parked & { kind: "parked"; group: string })
);

export interface Schedule {
  name: string;
  settings: { cron: string; timezone: string; every_ms: number; agent: string };
  paused: boolean;
  next_fire_at?: string;
  last_fired_at?: string;
  last_run_id: string;
  error: string;
  queued_ticks: number;
  skipped_ticks: number;
}

export interface Caller {
  subject: string;
  tenant: string;
  user: string;
  scopes: string[];
  any_tenant: boolean;
}

export interface Queue {
  kind: string;
  name: string;
  built_in: boolean;
  waiting: number;
  oldest_wait_ms: number;
  workers: number;
  tool?: {
    description: string;
    at_least_once: boolean;
    requires_approval: boolean;
    approval_condition: string;
    timeout_ms: number;
  };
}

export interface ConnectedWorker {
  worker_id: string;
  name: string;
  shared: boolean;
  built_in: boolean;
  capacity: number;
  leases: number;
  accepting: boolean;
  queues: string[];
  server_id: string;
}

export interface Group {
  name: string;
  types: string[];
  backlog: number;
  parked: number;
}

export interface Parked {
  run_id: string;
  seq: number;
  error: string;
  agent: string;
  user: string;
  parked_at?: string;
}

export interface Paged {
  next_page_token: string;
}

/** The response type of each RPC. */
export interface Responses {
  AnswerQuestion: object;
  CancelRun: { run: Run };
  CreateSession: object;
  ForkRun: { run: Run };
  GetAgent: { agent: { definition: string } };
  GetBulkOperation: { operation: BulkOperation };
  GetCaller: Caller;
  GetDecision: { pending: boolean; event?: LogEvent; run_status: string };
  GetRun: { run: Run };
  GetRunAgent: { agent?: { definition: string }; model: string };
  ListAgents: Paged & { names: string[] };
  ListApprovals: Paged & { approvals: Approval[] };
  ListBulkOperations: Paged & { operations: BulkOperation[]; paused_agents: string[] };
  ListGroups: { groups: Group[] };
  ListOutcomes: Paged & { rows: OutcomeRow[] };
  ListParked: Paged & { parked: Parked[] };
  ListQuestions: Paged & { questions: Question[] };
  ListQueues: Paged & { queues: Queue[] };
  ListRateLimits: { limits: RateLimit[] };
  ListRuns: Paged & { runs: Run[] };
  ListSchedules: Paged & { schedules: Schedule[] };
  ListTenants: Paged & { tenants: string[] };
  ListUnresolved: Paged & { calls: UnresolvedCall[] };
  ListUsage: Paged & { rows: UsageRow[] };
  ListWorkers: Paged & { workers: ConnectedWorker[]; partial: boolean };
  PauseRun: { run: Run };
  PauseSchedule: { schedule: Schedule };
  ReadPayload: { chunk: string };
  ResolveApproval: { already_decided: boolean; decided_by: string };
  ResolveCall: object;
  ResumeRun: { run: Run };
  ResumeSchedule: { schedule: Schedule };
  RetryParked: { retried: number };
  RetryRun: { run: Run; created: boolean };
  SendMessage: object;
  StartBulkOperation: { operation: BulkOperation };
  TriggerSchedule: { run: Run };
  UpdateBudget: { run: Run };
  WatchRun: { events: LogEvent[]; previews: Preview[] };
}

/** The arguments of a page. */
export interface PageContext {
  caller: Caller;
  query: URLSearchParams;
  /** Aborted when the user leaves the page. */
  signal: AbortSignal;
}

declare global {
  interface JSON {
    rawJSON(text: string): unknown;
    parse(
      text: string,
      reviver: (key: string, value: unknown, context: { source: string }) => unknown,
    ): any;
  }
}
