/* The stages, each on the survivors of those before it. docs/sampler.md defines them. */
#pragma once

#include "candidates.h"
#include "sampler/plan.h"

/* Under this probability, tokens lie too close together for an estimate to tell them apart. */
static inline bool lk_is_low_cutoff(double probability) { return probability < 1e-6; }

/* 0 leaves rank 1 alone. */
void lk_set_temperature(lk_candidates *candidates, double temperature);
void lk_set_dynamic_temperature(lk_candidates *candidates, const lk_sampler_config *config);

void lk_cut_n_sigma(lk_candidates *candidates, double sigmas);
void lk_cut_top_h(lk_candidates *candidates, double share);
void lk_cut_top_p(lk_candidates *candidates, double share, size_t min_keep);
void lk_cut_min_p(lk_candidates *candidates, double share, size_t min_keep);
void lk_cut_typical(lk_candidates *candidates, double share, size_t min_keep);
void lk_cut_epsilon(lk_candidates *candidates, double epsilon, size_t min_keep);
void lk_cut_eta(lk_candidates *candidates, double eta, size_t min_keep);
void lk_cut_xtc(lk_candidates *candidates, double threshold, const lk_id_set *exempt,
                size_t min_keep);
/* Both return the survivors' total weight. */
double lk_cut_mirostat_1(lk_candidates *candidates, double mu);
double lk_cut_mirostat_2(lk_candidates *candidates, double mu);

/* Replaces the y of listed and weighed candidates by adaptive-p's, and keeps the old in saved_y. */
void lk_apply_adaptive_p(lk_candidates *candidates, double total, double aim);
