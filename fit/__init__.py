"""Pure planning: model shapes, memory estimates, `plan_fit` and refusals. No I/O, no clock."""
