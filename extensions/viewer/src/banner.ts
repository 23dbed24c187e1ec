// The findings, one at a time, root cause first.
import { button, fill, html, setAttributes, setText } from "./dom";
import type { Finding } from "./scene";
import type { Part, Store } from "./store";

export class Banner implements Part {
  readonly element = html("div", { class: "wb-banner", role: "status" });
  private readonly message = html("span", { class: "wb-message" });
  private readonly more = button("Show all of it, or less", () => this.toggle(), "", "wb-labelled");
  private drawn = "";
  private index = 0;
  private isOpen = false;

  constructor(private readonly store: Store) {}

  draw(): void {
    const findings = visibleFindings(this.store);
    const lit = findings.indexOf(this.store.lit as Finding);
    this.index = lit < 0 ? this.index : lit;
    const finding = findings[this.index] ?? findings[0];
    const key = JSON.stringify([finding?.message, findings.length, this.isOpen, finding && this.element.clientWidth]);
    if (key === this.drawn) return;
    this.drawn = key;
    setAttributes(this.element, { hidden: !finding, "data-severity": finding?.severity, "data-open": this.isOpen });
    if (!finding) return;
    const position = findings.indexOf(finding);
    const next = () => this.store.showFinding(findings[(position + 1) % findings.length]);
    const details = finding.kind === "verdict" && finding.details;
    fill(this.message, finding.message, details && html("span", { class: "wb-details" }, details));
    fill(
      this.element,
      html("b", {}, finding.kind === "verdict" ? "verdict" : `${finding.kind} ${finding.severity}`),
      this.message,
      this.more,
      button("Show this finding", () => this.store.showFinding(finding), "Show", "wb-labelled"),
      findings.length > 1 && button("Next finding", next, `${position + 1} of ${findings.length} ›`, "wb-labelled"),
    );
    setText(this.more, this.isOpen ? "Less" : "More");
    this.more.hidden = !this.isOpen && !details && this.message.scrollHeight <= this.message.clientHeight + 1;
  }

  private toggle(): void {
    this.isOpen = !this.isOpen;
    this.store.update();
  }
}

/** A trace shows all that it found. A debugger shows what it has come to. */
export function visibleFindings({ run, status }: Store): Finding[] {
  return run.findings.filter((finding) => !status || finding.phase === "dims" || finding.step <= run.cursor);
}
