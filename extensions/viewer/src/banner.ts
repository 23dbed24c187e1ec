// The findings, one at a time, root cause first.
import { button, fill, html, setAttributes } from "./dom";
import type { Finding } from "./scene";
import type { Part, Store } from "./store";

export class Banner implements Part {
  readonly element = html("div", { class: "wb-banner", role: "status" });
  private drawn = "";
  private index = 0;

  constructor(private readonly store: Store) {}

  draw(): void {
    const findings = visibleFindings(this.store);
    const finding = findings[this.index] ?? findings[0];
    const key = JSON.stringify([finding?.message, findings.length]);
    if (key === this.drawn) return;
    this.drawn = key;
    setAttributes(this.element, { hidden: !finding, "data-severity": finding?.severity });
    if (!finding) return;
    const position = findings.indexOf(finding);
    const next = () => {
      this.index = (position + 1) % findings.length;
      this.store.showFinding(findings[this.index]);
    };
    fill(
      this.element,
      html("b", {}, finding.kind === "verdict" ? "verdict" : `${finding.kind} ${finding.severity}`),
      html("span", { class: "wb-message" }, finding.message),
      button("Show this finding", () => this.store.showFinding(finding), "Show", "wb-labelled"),
      findings.length > 1 && button("Next finding", next, `${position + 1} of ${findings.length} ›`, "wb-labelled"),
    );
  }
}

/** A trace shows all that it found. A debugger shows what it has come to. */
export function visibleFindings({ run, status }: Store): Finding[] {
  return run.findings.filter((finding) => !status || finding.phase === "dims" || finding.step <= run.cursor);
}
