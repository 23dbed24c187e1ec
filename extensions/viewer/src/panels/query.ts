// Asks the kernel one question at a time. What is wanted in the meantime replaces what was wanted before.
import type { Store } from "../store";

export class Query<Answer, Question extends object = object> {
  private wanted: Question | null = null;
  private asked = "";
  private waiting = false;

  constructor(
    private readonly store: Store,
    private readonly kind: string,
    private readonly onAnswer: (answer: Answer, question: Question) => void,
    private readonly onError: (message: string) => void,
  ) {}

  forget(): void {
    this.asked = "";
  }

  /** `version` asks again although the parameters are the same. */
  async want(parameters: Question, version = 0): Promise<void> {
    const key = JSON.stringify([parameters, version]);
    if (key === this.asked) return;
    this.asked = key;
    this.wanted = parameters;
    if (this.waiting) return;
    this.waiting = true;
    while (this.wanted) {
      const asking: Question = this.wanted;
      this.wanted = null;
      try {
        const answer = await this.store.kernel.ask<Answer>(this.kind, asking);
        if (!this.wanted) this.onAnswer(answer, asking);
      } catch (error) {
        this.onError((error as Error).message);
      }
    }
    this.waiting = false;
  }
}
