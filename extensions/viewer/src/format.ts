import type { Pair, Portable } from "./scene";

export function formatNumber(portable: Portable): string {
  const value = Number(portable);
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "Inf");
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) return value.toExponential(1);
  return String(size >= 1000 ? Math.round(value) : Number(value.toPrecision(3)));
}

export function formatSeconds(seconds: number): string {
  if (seconds >= 1) return `${formatNumber(seconds)} s`;
  return seconds >= 1e-3 ? `${formatNumber(seconds * 1e3)} ms` : `${formatNumber(seconds * 1e6)} µs`;
}

export function formatGain(gain: Portable, unit: string): string {
  const value = Number(gain);
  const text = unit && Number.isFinite(value) ? value.toFixed(2) : formatNumber(value);
  return `${value > 0 ? "+" : ""}${text} ${unit}`.trim();
}

export function formatPair([elements, tokens]: Pair): string {
  return `${elements}:${tokens}`;
}

export function clamp(value: number, least: number, most: number): number {
  return Math.max(least, Math.min(most, value));
}

export function formatBytes(bytes: number): string {
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, 4);
  return `${formatNumber(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
