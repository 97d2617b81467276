// Numeric helpers that `Math` lacks.

/** Limit `value` to the range from `min` to `max`, inclusive. */
export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
