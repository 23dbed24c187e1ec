// The values of a run's tiny tensors, and the arithmetic of its steps. See workbench/views/numbers.py.
import { formatNumber } from "./format";
import type { Run } from "./run";
import type { Portable } from "./scene";
import type { Kernel } from "./store";

export interface Tiny {
  shape: number[];
  elements: number[];
  kind?: "float" | "integer" | "bool";
  /** Which of its tensor's values it is. */
  iteration?: number;
}

interface Answer {
  last: number;
  values: [tensor: number, step: number, shape: number[], elements: Portable[], kind: Tiny["kind"]][];
  workings: Record<number, string[]>;
}

export class Numbers {
  readonly workings: Answer["workings"] = {};
  /** Of any one step. */
  mostLines = 0;
  private readonly values = new Map<number, [step: number, Tiny][]>();
  private known = -1;
  private asked = -1;

  constructor(private readonly run: Run) {}

  /** For the steps that have been taken since it last asked. A page that gets no answer goes without numbers. */
  async refresh(kernel: Kernel, onAnswer: () => void): Promise<void> {
    const { run } = this;
    if (this.asked !== this.known || this.known >= run.last || run.isPaging || run.scene.placement) return;
    this.asked = run.last;
    const answer = await kernel.ask<Answer>("numbers", { scope: run.scope, start: this.known + 1 }).catch(() => null);
    if (!answer) return;
    for (const [tensor, step, shape, elements, kind] of answer.values) {
      const values = this.values.get(tensor) ?? [];
      values.push([step, { shape, elements: elements.map(Number), kind, iteration: values.length }]);
      this.values.set(tensor, values);
    }
    Object.assign(this.workings, answer.workings);
    this.mostLines = Math.max(this.mostLines, ...Object.values(answer.workings).map(({ length }) => length));
    this.known = answer.last;
    this.asked = Math.max(this.asked, this.known); // They stay apart once the run is longer than numbers are given for.
    onAnswer();
  }

  /** The latest value that a tensor has at a step. */
  of(tensor: number, step = this.run.cursor): Tiny | undefined {
    return step > this.known ? undefined : this.values.get(tensor)?.findLast(([written]) => written <= step)?.[1];
  }

  /** The value that a gradient is the gradient of, which in a loop is not the latest. */
  primalOf(gradient: number): Tiny | undefined {
    const { primal = -1, iteration = 0 } = this.run.scene.tensors[gradient];
    return this.values.get(primal)?.[iteration]?.[1];
  }

  /** The whole gradient of a tensor that has one value. */
  gradientOf(tensor: number): Tiny | undefined {
    const { gradientsOf, scene } = this.run;
    return scene.tensors[tensor].stream ? undefined : this.of(gradientsOf[tensor][0]);
  }

  /** Undefined unless all of them are known, and of one shape. */
  sumOf(parts: number[]): Tiny | undefined {
    const [first, ...rest] = parts.map((part) => this.of(part));
    if (!first || rest.some((part) => !part || String(part.shape) !== String(first.shape))) return undefined;
    const added = (own: number, index: number) => rest.reduce((sum, part) => sum + (part as Tiny).elements[index], own);
    return { shape: first.shape, elements: first.elements.map(added) };
  }
}

/** 3, [1, 2] or [1, 2; 3, 4], in which a row is the last axis. */
export function tinyText({ shape, elements, kind }: Tiny): string {
  const isExact = (element: number) => kind === "integer" && Number.isSafeInteger(element);
  const texts = elements.map((element) =>
    kind === "bool" ? (element ? "True" : "False") : isExact(element) ? String(element) : formatNumber(element),
  );
  const length = shape.at(-1);
  if (length === undefined) return texts[0];
  return `[${texts.map((text, index) => (index ? (index % length ? ", " : "; ") : "") + text).join("")}]`;
}

/** Whether typed numbers are these, as far as three digits tell. Null if they are no numbers, or too few or many. */
export function isGuessed(text: string, { elements }: Tiny): boolean | null {
  const words =
    text
      .replaceAll("−", "-")
      .replace(/\s*\/\s*/g, "/")
      .match(/[^\s,;[\]()]+/g) ?? [];
  const typed = words.map((word) => (/^nan$/i.test(word) ? Number.NaN : quotient(word)));
  if (typed.length !== elements.length || typed.includes(null)) return null;
  const largest = Math.max(...elements.filter(Number.isFinite).map(Math.abs), 0);
  return elements.every((element, index) => {
    const guess = typed[index] as number;
    if (!Number.isFinite(element)) return Object.is(guess, element);
    return Math.abs(guess - element) <= 0.006 * Math.abs(element) + 1e-6 * largest;
  });
}

function quotient(word: string): number | null {
  const parts = word.split("/").map((part) => (part ? Number(part.replace(/inf(inity)?$/i, "Infinity")) : Number.NaN));
  return parts.length > 2 || parts.some(Number.isNaN) ? null : parts[0] / (parts[1] ?? 1);
}
