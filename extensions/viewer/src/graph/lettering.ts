// How wide a text will be, found without making the browser lay out the page.
const MOST_KEPT = 5000;

const widths = new Map<string, number>();
let context: CanvasRenderingContext2D | null = null;
let family = "sans-serif";

export function useFontOf(element: Element): void {
  const { fontFamily } = getComputedStyle(element);
  if (fontFamily !== family) widths.clear();
  family = fontFamily || family;
}

export function textWidth(text: string, size: number, isBold = false): number {
  // The page gives all digits one width.
  const [font, even] = [`${isBold ? 700 : 400} ${size}px ${family}`, text.replace(/\d/g, "0")];
  const key = `${size} ${isBold} ${even}`;
  context ??= document.createElement("canvas").getContext("2d") as CanvasRenderingContext2D;
  if (widths.size > MOST_KEPT) widths.clear();
  if (!widths.has(key)) {
    context.font = font;
    widths.set(key, Math.ceil(context.measureText(even).width));
  }
  return widths.get(key) as number;
}
