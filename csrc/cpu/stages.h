/* The stages, each on the survivors of those before it. docs/sampler.md defines them. */
#pragma once

#include "pool.h"
#include "sampler/plan.h"

/* 0 leaves rank 1 alone. */
void lk_set_temperature(lk_pool *pool, double temperature);
double lk_dynamic_temperature(lk_pool *pool, double middle, double range, double exponent);

void lk_cut_n_sigma(lk_pool *pool, double sigmas);
void lk_cut_top_h(lk_pool *pool, double share);
void lk_cut_top_p(lk_pool *pool, double share, size_t min_keep);
void lk_cut_min_p(lk_pool *pool, double share, size_t min_keep);
void lk_cut_typical(lk_pool *pool, double share, size_t min_keep);
void lk_cut_epsilon(lk_pool *pool, double epsilon, size_t min_keep);
void lk_cut_eta(lk_pool *pool, double eta, size_t min_keep);
void lk_cut_xtc(lk_pool *pool, double threshold, const lk_id_set *exempt, size_t min_keep);
void lk_cut_mirostat_1(lk_pool *pool, double mu);

/* Replaces the y of a listed and weighed pool by adaptive-p's, and keeps the old in saved_y. */
void lk_favour_probability(lk_pool *pool, double total, double target);
