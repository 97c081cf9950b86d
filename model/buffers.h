// Views into the model's memory, which model_plan takes.
#pragma once
#include "model/model.h"

// A layer's activations from `row` on. Layer `layers` is the final norm: only x and x_norm.
Activations activations_at(const Model *m, int layer, int row);
ActivationGradients activation_gradients_at(const Model *m, int row);
