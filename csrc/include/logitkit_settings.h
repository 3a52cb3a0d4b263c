/* Every scalar setting, once. The C struct, its checks, the Python keywords and the command
 * line's flags all follow this list.
 *
 * X(kind, name, default, least, most, range in words, help). A default outside the range means
 * "off": C callers leave it in place, and Python spells it None. */
#ifndef LOGITKIT_SETTINGS_H
#define LOGITKIT_SETTINGS_H

/* clang-format off */
#define LK_SETTINGS(X) \
    X(REAL, temperature, 1, 0, DBL_MAX, "finite and >= 0", \
      "divides the logits; 0 is greedy") \
    X(INTEGER, top_k, 0, -1, DBL_MAX, "an integer >= -1", \
      "keep the k best tokens; 0 or -1 is off") \
    X(REAL, top_p, 1, 0, 1, "in [0, 1]", \
      "keep the best tokens until they hold this share of the probability; 1 is off") \
    X(REAL, min_p, 0, 0, 1, "in [0, 1]", \
      "keep tokens with at least this share of the best one's probability; 0 is off") \
    X(FLAG, temperature_last, 0, 0, 1, "True or False", \
      "place the cuts at temperature 1, as llama.cpp does") \
    X(REAL, softcap, 0, DBL_MIN, DBL_MAX, "finite and > 0", \
      "replace each logit x by softcap * tanh(x / softcap)") \
    X(INTEGER, vocab_size, 0, 1, LK_MAX_VOCABULARY, "an integer in [1, the row's length]", \
      "ignore ids from this one on (padding)")
/* clang-format on */

#endif
