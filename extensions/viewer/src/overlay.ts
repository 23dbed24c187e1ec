// Colouring the nodes by a quantity, with a legend. A node gets its colour when it has fired.
import { type Child, html } from "./dom";
import { clamp, formatBytes, formatGain, formatNumber, formatSeconds } from "./format";
import type { Run } from "./run";
import type { Box, Portable, Scene } from "./scene";

export type Colouring =
  | "state"
  | "time"
  | "memory"
  | "value range"
  | "gradient norm"
  | "isolated error"
  | "accumulated error"
  | "backend"
  | "gain";

export interface Overlay {
  paint(nodes: number[]): { colour: string; text: string } | null;
  legend(): Child[];
}

/** By node. */
export type Values = (Portable | null)[];

/** What the kernel has to measure for a colouring. */
export const MEASURES: Partial<Record<Colouring, string>> = { memory: "bytes", "value range": "magnitude" };

const LARGE_ERROR = 0.1;
const LOW = "#35a0e8";
const HIGH = "#f5560c";
const NONFINITE = "#e600c8";
const BACKEND_COLOURS = ["#3b82f6", "#f08c1a", "#22a565", "#d4509b", "#8b6cf0", "#14a8b8", "#b8a000"];

export function backendColour(lane: number): string {
  return BACKEND_COLOURS[lane % BACKEND_COLOURS.length];
}

export function colourings({ planned, placement, comparison, mending }: Scene): Colouring[] {
  if (mending) return ["gain", "state"];
  if (placement) return ["backend", "state"];
  if (planned.forward === undefined) return ["state"];
  const ofRuns: Colouring[] = ["state", "time", "memory", "value range"];
  return [
    ...(comparison ? (["isolated error", "accumulated error"] as const) : []),
    ...ofRuns,
    ...(planned.backward ? (["gradient norm"] as const) : []),
  ];
}

/** The nodes that a box is coloured by. What is folded into a node is not part of it. */
export function paintedNodes({ kind, members }: Box): number[] {
  return kind === "group" ? members : members.slice(0, 1);
}

export function overlayOf(run: Run, colouring: Colouring, measured: Values, boxes: Box[]): Overlay | null {
  const scaled = (...parts: Scale) => logScale(boxes, ...parts);
  const hasFired = (node: number) => run.now.fired[node] > 0;
  switch (colouring) {
    case "state":
      return null;
    case "backend":
      return backends(run);
    case "gain":
      return gains(run);
    case "time":
      return scaled(run.seconds, hasFired, sum, formatSeconds);
    case "memory":
      return scaled(measured, hasFired, sum, formatBytes);
    case "value range": {
      const format = (value: number) => (Number.isFinite(value) ? "±" : "") + formatNumber(value);
      const overlay = scaled(measured, hasFired, Math.max, format);
      return { ...overlay, legend: () => [...overlay.legend(), html("span", { class: "wb-muted" }, "masks aside")] };
    }
    case "isolated error":
      return scaled(errors(run, "isolated"), hasFired, Math.max, formatNumber, leastTop(run));
    case "accumulated error":
      return scaled(errors(run, "accumulated"), hasFired, Math.max, formatNumber, leastTop(run));
    case "gradient norm": {
      const gradientsOf = (node: number) => run.scene.nodes[node].outputs.flatMap((tensor) => run.gradientsOf[tensor]);
      const isKnown = (node: number) => run.latestNorm(gradientsOf(node)) !== null;
      return scaled(gradientNorms(run), isKnown, Math.max, (value) => `|g| ${formatNumber(value)}`);
    }
  }
}

function sum(a: number, b: number): number {
  return a + b;
}

/** Where nothing differs, mere rounding must not get the worst colour. */
function leastTop({ scene }: Run): number {
  return scene.comparison?.rows.some(({ status }) => status === "differs") ? 0 : LARGE_ERROR;
}

function errors(run: Run, kind: "isolated" | "accumulated"): Values {
  const values: (number | null)[] = run.scene.nodes.map(() => null);
  for (const { node, [kind]: error } of run.scene.comparison?.rows ?? []) {
    if (node >= 0 && error !== null) values[node] = Math.max(values[node] ?? 0, Number(error));
  }
  return values;
}

function gradientNorms(run: Run): Values {
  const values: (number | null)[] = run.scene.nodes.map(() => null);
  for (const [field, gradient, , norm] of run.steps.flatMap((step) =>
    step.phase === "backward" ? step.changes : [],
  )) {
    const { whole, primal = -1 } = run.scene.tensors[field === "norm" ? gradient : -1] ?? {};
    const node = run.writerOf[primal] ?? -1;
    if (whole && node >= 0) values[node] = Math.max(values[node] ?? 0, Number(norm));
  }
  return values;
}

type Scale = [
  values: Values,
  isKnown: (node: number) => boolean,
  combine: (a: number, b: number) => number,
  format: (value: number) => string,
  leastTop?: number,
];

/** It spans the boxes of the drawing over all recorded steps, so that it holds still while they play. */
function logScale(boxes: Box[], ...[values, isKnown, combine, format, leastTop = 0]: Scale): Overlay {
  const combined = (nodes: number[]) => nodes.reduce((total, node) => combine(total, Number(values[node] ?? 0)), 0);
  const sizes = boxes.map((box) => combined(paintedNodes(box))).filter((size) => size > 0 && Number.isFinite(size));
  const most = sizes.reduce((a, b) => Math.max(a, b), leastTop);
  const least = sizes.reduce((a, b) => Math.min(a, b), most);
  const colourOf = (value: number) => {
    if (value === 0) return "var(--paper)";
    const share = value >= most ? 1 : clamp(Math.log(value / least) / Math.log(most / least), 0, 1) || 0;
    return Number.isFinite(value) ? `color-mix(in oklab, ${HIGH} ${Math.round(share * 100)}%, ${LOW})` : NONFINITE;
  };
  return {
    paint(nodes) {
      const known = nodes.filter((node) => (values[node] ?? null) !== null && isKnown(node));
      const value = combined(known);
      return known.length ? { colour: colourOf(value), text: format(value) } : null;
    },
    legend: () => [
      least < most && format(least),
      html("i", {
        class: "wb-ramp",
        title: "Log scale",
        style: `background: linear-gradient(90deg in oklab, ${LOW}, ${HIGH})`,
      }),
      format(most),
      values.some((value) => !Number.isFinite(Number(value))) && swatch(NONFINITE, "NaN or Inf"),
    ],
  };
}

/** On a linear scale, since few layers matter. A group shows its best layer. */
function gains(run: Run): Overlay {
  const { layers = [], unit = "" } = run.scene.mending ?? {};
  const values = new Map(layers.map(({ node, gain }) => [node, Number(gain)]));
  const most = [...values.values()].filter(Number.isFinite).reduce((a, b) => Math.max(a, b), 0);
  return {
    paint(nodes) {
      const known = nodes.flatMap((node) => values.get(node) ?? []);
      const best = known.reduce((a, b) => Math.max(a, b), known[0]);
      const share = Math.round(100 * (clamp(best / most, 0, 1) || 0));
      return known.length
        ? { colour: `color-mix(in oklab, ${HIGH} ${share}%, ${LOW})`, text: formatGain(best, unit) }
        : null;
    },
    legend: () => [
      "0",
      html("i", { class: "wb-ramp", style: `background: linear-gradient(90deg in oklab, ${LOW}, ${HIGH})` }),
      formatGain(most, unit),
    ],
  };
}

function backends(run: Run): Overlay {
  const { backends: names = [], decisions = [] } = run.scene.placement ?? {};
  const lanes = new Map(decisions.filter(({ lane }) => lane >= 0).map(({ node, lane }) => [node, lane]));
  return {
    paint(nodes) {
      const placed = nodes.filter((node) => lanes.has(node) && run.now.state[node] === "done");
      const counts = names.map((_, lane) => placed.filter((node) => lanes.get(node) === lane).length);
      const used = counts.flatMap((count, lane) =>
        count ? [placed.length > 1 ? `${count} ${names[lane]}` : names[lane]] : [],
      );
      return placed.length
        ? { colour: backendColour(counts.indexOf(Math.max(...counts))), text: used.join(", ") }
        : null;
    },
    legend: () => names.map((name, lane) => swatch(backendColour(lane), name)),
  };
}

function swatch(colour: string, text: string): HTMLElement {
  return html("span", {}, html("i", { class: "wb-swatch", style: `background: ${colour}` }), text);
}
