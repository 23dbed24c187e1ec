import { LabIcon } from "@jupyterlab/ui-components";

// JupyterLab recolours what has the class jp-icon-selectable when its row in the file browser is selected.
function icon(name: string, colour: string, outline: string): LabIcon {
  const path = `<path class="jp-icon-selectable" fill="${colour}" d="${outline}"/>`;
  const svgstr = `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">${path}</svg>`;
  return new LabIcon({ name: `workbench:${name}`, svgstr });
}

const box = (x: number, y: number) =>
  `M${x + 1} ${y}h7a1 1 0 0 1 1 1v4a1 1 0 0 1-1 1h-7a1 1 0 0 1-1-1v-4a1 1 0 0 1 1-1z`;
const TWO_NODES_INTO_ONE = `${box(2, 3)}${box(13, 3)}${box(7.5, 15)}M5.5 9h2v2h9V9h2v4H13v2h-2v-2H5.5z`;

export const modelIcon = icon("model", "#2f7df6", TWO_NODES_INTO_ONE);
export const traceIcon = icon("trace", "#f07b12", TWO_NODES_INTO_ONE);
