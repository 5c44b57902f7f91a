"""A `Recipe` is what the user asked for, and a `Plan` is what each layer gets. Neither depends on a framework."""

from narrowfloat.recipes.plan import Candidate, LayerPlan, Plan, make_plan
from narrowfloat.recipes.recipe import Recipe, default_scale_rule

__all__ = ["Candidate", "LayerPlan", "Plan", "Recipe", "default_scale_rule", "make_plan"]
