// An exported page has no kernel, so its questions are answered from the file. See workbench/views/answers.py.
import { html } from "./dom";
import { clamp } from "./format";
import { unpackText } from "./packing";
import type { Difference } from "./panels/difference";
import type { Slice } from "./panels/tensor";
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
  values: Record<number, (Pick<Slice, "shape" | "statistics"> & { piece?: string | null }) | undefined>;
}

interface Piece {
  at: number[];
  planes: Required<Pick<Slice, "index" | "heat" | "values">>[];
}

interface Answers {
  opening: [cursor: number, selection: string | null];
  inspect: Record<string, { why: string[] }>;
  schedule: Record<string, object>;
  live: Record<string, object | undefined>;
  measures: Record<string, object>;
  difference: Record<number, string | null | undefined>;
  numbers: object;
  tensor: Record<string, Recorded>;
  /** Of the outermost run: those inside it by their scope, packed. Of one of those: its scene. */
  bodies?: Record<string, string>;
  scene?: string;
}

interface TensorQuestion {
  name: string;
  step: number;
  gradient: boolean;
  iteration: number | null;
  at: number[] | null;
}

const BODY_LEFT_OUT =
  "That run of the body is not in this file, which has the first 20 iterations of a loop and the last, as far as there is room. A saved trace has all.";
const WINDOW = [10, 8];
const LEFT_OUT = "did not fit in this file. Export it again with a larger value_bytes.";

class FileKernel implements Kernel {
  private readonly bodies = new Map<string, string>();
  private readonly runs = new Map<string, RunInFile>();

  constructor(answers: Answers) {
    this.runs.set("[]", new RunInFile(answers));
    for (const [scope, packed] of Object.entries(answers.bodies ?? {}))
      this.bodies.set(JSON.stringify(JSON.parse(scope)), packed);
  }

  report(): void {}

  select(): void {}

  async ask<T>(kind: string, parameters: { scope?: Scope }): Promise<T> {
    const scope = JSON.stringify(parameters.scope ?? []);
    const packed = this.bodies.get(scope);
    const run = this.runs.get(scope) ?? (packed && new RunInFile(await unpackText<Answers>(packed)));
    if (!run) throw new Error(BODY_LEFT_OUT);
    this.runs.set(scope, run);
    return run.answer(kind, parameters) as T;
  }
}

class RunInFile {
  private readonly gradients = new Map<string, Recorded>();

  constructor(private readonly answers: Answers) {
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
      tensor: (question: TensorQuestion) => this.tensor(question),
    };
    return answerers[kind as keyof typeof answerers](parameters as never);
  }

  private async difference(row: number): Promise<Difference> {
    const piece = this.answers.difference[row];
    return {
      ...(piece ? await unpackText<Difference>(piece) : { text: `Its values ${LEFT_OUT}`, shape: [] }),
      index: [],
    };
  }

  private async tensor({ name, step, gradient, iteration: wanted, at }: TensorQuestion): Promise<Partial<Slice>> {
    const reached = (recorded?: Recorded) =>
      recorded?.steps.filter((written) => written <= Math.max(step, 0)).length ?? 0;
    const own = this.answers.tensor[name];
    const iterations = reached(own);
    const iteration = Math.min(wanted ?? iterations - 1, iterations - 1);
    const recorded = gradient ? this.gradients.get(JSON.stringify([name, iteration])) : own;
    if (!recorded || !reached(recorded))
      return { iterations, iteration, absent: `It has no ${gradient ? "gradient" : "value"} at this step.` };
    const { piece, ...described } = recorded.values[gradient ? 0 : iteration] ?? {};
    const slice: Partial<Slice> = { ...described, axes: own.axes, iterations, iteration };
    if (slice.shape?.includes(0)) return slice;
    if (!piece) return { ...slice, absent: `Its values ${LEFT_OUT}` };
    const { at: opening, planes } = await unpackText<Piece>(piece);
    const place = at ?? opening;
    const plane = planes.find(({ index }) => index.every((value, axis) => value === place[axis]));
    if (!plane) return { ...slice, index: place.slice(0, -2), absent: `This slice ${LEFT_OUT}` };
    const { row, column, cells } = plane.values;
    const [down, right] = [0, 0, ...place].slice(-2);
    const top = clamp(down - row, 0, Math.max(cells.length - WINDOW[0], 0));
    const left = clamp(right - column, 0, Math.max(cells[0].length - WINDOW[1], 0));
    const window = cells.slice(top, top + WINDOW[0]).map((line) => line.slice(left, left + WINDOW[1]));
    const isHeld = cells[down - row]?.[right - column] !== undefined;
    const values = { row: row + top, column: column + left, cells: window };
    return { ...slice, ...plane, values, absent: isHeld ? undefined : `The values there ${LEFT_OUT}` };
  }
}

export async function renderPage(parent: HTMLElement, scene: string, packedAnswers: string): Promise<void> {
  const [run, answers] = [new Run(await unpackText<Scene>(scene)), await unpackText<Answers>(packedAnswers)];
  const store = new Store(run, new FileKernel(answers));
  run.seek(answers.opening[0]);
  store.select(answers.opening[1]);
  const root = html("div", { class: "wb" });
  parent.append(root);
  new Viewer(root, store);
  root.focus();
}
