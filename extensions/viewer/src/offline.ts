// An exported page has no kernel, so its questions are answered from the file. See workbench/views/answers.py.
import { html } from "./dom";
import { type Kept, lookAt } from "./kept";
import { unpackText } from "./packing";
import type { Difference } from "./panels/difference";
import type { Slice, TensorQuestion } from "./panels/tensor";
import { Run, type Scope } from "./run";
import type { Scene } from "./scene";
import { type Kernel, Store } from "./store";
import { Viewer } from "./viewer";

interface Recorded {
  /** The step at which each iteration got its value. */
  steps: number[];
  axes: Slice["axes"];
  /** For a gradient: its tensor and iteration. */
  of?: [string, number];
  isStream?: boolean;
  values: Record<number, (Pick<Slice, "shape" | "statistics"> & { piece?: number | null }) | undefined>;
}

/** The values, which the answers refer to by number. */
type Pieces = (Kept | Difference)[];

interface Answers {
  opening: [cursor: number, selection: string | null];
  inspect: Record<string, { why: string[] }>;
  schedule: Record<string, object>;
  live: Record<string, object | undefined>;
  measures: Record<string, object>;
  difference: Record<number, number | null | undefined>;
  numbers: object;
  tensor: Record<string, Recorded>;
  /** Of the outermost run: those inside it by their scope, packed. Of one of those: its scene. */
  bodies?: Record<string, string>;
  scene?: string;
}

const BODY_LEFT_OUT =
  "That run of the body is not in this file, which has the first 20 iterations of a loop and the last, as far as there is room. A saved trace has all.";
const NOT_RECORDED =
  "That is left out of this file, which has only tensors, and of a loop the first 200 iterations and the last.";
const LEFT_OUT = "left out of this file, for lack of room. Export it again with a larger value_bytes.";

class FileKernel implements Kernel {
  private readonly bodies = new Map<string, string>();
  private readonly runs = new Map<string, RunInFile>();

  constructor(
    answers: Answers,
    private readonly pieces: Pieces,
  ) {
    this.runs.set("[]", new RunInFile(answers, pieces));
    for (const [scope, packed] of Object.entries(answers.bodies ?? {}))
      this.bodies.set(JSON.stringify(JSON.parse(scope)), packed);
  }

  report(): void {}

  select(): void {}

  async ask<T>(kind: string, parameters: { scope?: Scope }): Promise<T> {
    const scope = JSON.stringify(parameters.scope ?? []);
    const packed = this.bodies.get(scope);
    const run = this.runs.get(scope) ?? (packed && new RunInFile(await unpackText<Answers>(packed), this.pieces));
    if (!run) throw new Error(BODY_LEFT_OUT);
    this.runs.set(scope, run);
    return run.answer(kind, parameters) as T;
  }
}

class RunInFile {
  private readonly gradients = new Map<string, Recorded>();

  constructor(
    private readonly answers: Answers,
    private readonly pieces: Pieces,
  ) {
    for (const recorded of Object.values(answers.tensor))
      if (recorded.of) this.gradients.set(JSON.stringify(recorded.of), recorded);
  }

  answer(kind: string, parameters: object): unknown {
    const { answers } = this;
    const answerers = {
      body: () => answers,
      numbers: () => answers.numbers,
      inspect: ({ name }: { name: string }) => ({ ...answers.inspect[name], isAtTheEnd: true }),
      schedule: ({ phase }: { phase: string }) => answers.schedule[phase] ?? { slots: [], next: null },
      live_bytes: ({ policy, workers }: { policy: string | null; workers: number }) =>
        answers.live[`${policy ?? ""} ${workers}`] ?? {
          absent: "This file does not hold that. A notebook can show it.",
        },
      measures: ({ kind: measure }: { kind: string }) => answers.measures[measure],
      trial: () => Promise.reject(new Error("Only a notebook can measure another choice.")),
      difference: ({ row }: { row: number }) => this.difference(row),
      source: () => Promise.reject(new Error("Only a notebook can follow an element through this node.")),
      tensor: (question: TensorQuestion) => this.tensor(question),
    };
    return answerers[kind as keyof typeof answerers](parameters as never);
  }

  private difference(row: number): Difference {
    const piece = this.pieces[this.answers.difference[row] ?? -1] as Difference | undefined;
    return piece ? { ...piece, isOnlySlice: true } : { text: `Its values were ${LEFT_OUT}`, shape: [], index: [] };
  }

  private tensor({ name, step, gradient, iteration: wanted, at }: TensorQuestion): Slice {
    const reached = (recorded?: Recorded) =>
      recorded?.steps.filter((written) => written <= Math.max(step, 0)).length ?? 0;
    const gradientAt = (iteration: number) => this.gradients.get(JSON.stringify([name, iteration]));
    const own = this.answers.tensor[name];
    const iterations = reached(own);
    if (!iterations) return { absent: "It has no value at this step." };
    // The backward pass takes the iterations from last to first.
    const latest = gradient ? own.steps.findIndex((_, iteration) => reached(gradientAt(iteration))) : -1;
    const iteration = (own.isStream ? wanted : null) ?? (latest < 0 ? iterations - 1 : latest);
    const counts = { iterations, iteration };
    if (iteration >= iterations)
      return { ...counts, absent: `It has no value for iteration ${iteration} at this step.` };
    const recorded = gradient ? gradientAt(iteration) : own;
    if (!recorded || !reached(recorded)) return { ...counts, absent: "It has no gradient at this step." };
    const { piece, shape, statistics } = recorded.values[gradient ? 0 : iteration] ?? {};
    if (!shape) return { ...counts, absent: NOT_RECORDED };
    const slice = { ...counts, shape, statistics, axes: own.axes };
    if (shape.includes(0)) return slice;
    const kept = this.pieces[piece ?? -1] as Kept | undefined;
    if (!kept) return { ...slice, absent: `Its values were ${LEFT_OUT}` };
    const look = lookAt(kept, shape, at);
    return { ...slice, ...look, absent: look.values ? undefined : `The values there were ${LEFT_OUT}` };
  }
}

export async function renderPage(
  parent: HTMLElement,
  scene: string,
  packedAnswers: string,
  pieces: Pieces = [],
): Promise<void> {
  const [run, answers] = [new Run(await unpackText<Scene>(scene)), await unpackText<Answers>(packedAnswers)];
  const store = new Store(run, new FileKernel(answers, pieces));
  run.seek(answers.opening[0]);
  store.select(answers.opening[1]);
  const root = html("div", { class: "wb" });
  parent.append(root);
  new Viewer(root, store);
  root.focus();
}
