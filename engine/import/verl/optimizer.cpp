// Translates the actor's optimizer, and compares the critic's with it.

#include <troupe/engine/import/verl/sections.hpp>
#include <troupe/io/error.hpp>

namespace troupe::verl {
namespace {

/// The actor and the critic each have these settings, with the same defaults.
struct OptimizerSettings {
  PeerSetting kind, weight_decay, max_norm, betas;
  /// verl accepts the limit on the norm beside `optim`, and never reads it there.
  bool has_unread_norm;
};

OptimizerSettings optimizer_below(Translation& t, const std::string& section) {
  PeerSetting kind = t.take({section + "optim.optimizer"}, "AdamW");
  // Megatron's "adam" has the weight decay of AdamW.
  if (kind.text() == "adam" || kind.text() == "adamw") kind.value = "AdamW";
  if (kind.text() == "sgd") kind.value = "SGD";
  // verl has three names for the limit on the gradient's norm. If a job gives several, the last in this list wins.
  PeerSetting max_norm{section + "optim.clip_grad", 1};
  for (const char* name : {"grad_clip", "optim.clip_grad", "optim.grad_clip"}) {
    if (const PeerSetting one = t.take({section + name}); one.is_set()) max_norm = one;
  }
  return {.kind = kind,
          .weight_decay = t.take({section + "optim.weight_decay"}, 0.01),
          .max_norm = max_norm,
          .betas = t.take({section + "optim.betas"}, {0.9, 0.999}),
          .has_unread_norm = max_norm.name == section + "grad_clip" && max_norm.value != 1};
}

void translate_schedule(Translation& t, const Batches& batches) {
  const PeerSetting steps = t.take({actor("optim.lr_warmup_steps")}, -1),
                    ratio = t.take({actor("optim.lr_warmup_steps_ratio")}, 0);
  steps.whole() > 0 ? t.carry("trainer.warmup_steps", steps.whole() * batches.updates, {steps})
                    : t.carry("trainer.warmup_ratio", ratio);
  const PeerSetting schedule =
      t.take({actor("optim.lr_scheduler_type"), actor("optim.warmup_style"), actor("optim.lr_decay_style")},
             engine_of(t) == "veomni" ? "cosine" : "constant");
  t.carry_choice("trainer.schedule", schedule, {{"constant", "constant"}, {"linear", "linear"}, {"cosine", "cosine"}});
  const PeerSetting floor = t.take({actor("optim.min_lr_ratio"), actor("optim.min_lr"), actor("optim.lr_min")}, 0);
  if (floor.number() > 0 && schedule.text() != "constant") t.miss(floor, "The rate falls towards 0.");
}

}  // namespace

void translate_optimizer(Translation& t, const Batches& batches) {
  const OptimizerSettings own = optimizer_below(t, actor(""));
  t.carry_choice("trainer.optimizer", own.kind, {{"AdamW", "adamw"}, {"SGD", "sgd"}});
  t.carry("trainer.learning_rate", t.take({actor("optim.lr")}, 1e-6));
  t.carry("trainer.weight_decay", own.weight_decay);
  t.carry("trainer.max_grad_norm", own.max_norm);
  if (own.has_unread_norm) assume_meant(t, own.max_norm, "reads only optim.clip_grad");
  if (own.betas.value.size() != 2) throw InputError("{} must be a list of two numbers", own.betas.name);
  t.carry("trainer.adam_beta1", own.betas.value[0], {own.betas});
  t.carry("trainer.adam_beta2", own.betas.value[1], {own.betas});
  translate_schedule(t, batches);
}

void compare_critic_with_actor(Translation& t, const Batches& batches) {
  const auto compare = [&](const PeerSetting& critics, const PeerSetting& actors) {
    const std::string reason = "The critic has the actor's value.";
    critics.value == actors.value ? t.drop(critics, reason) : t.miss(critics, reason);
  };
  compare(t.take({"critic.ppo_mini_batch_size"}, batches.mini_batch.value), batches.mini_batch);
  compare(t.take({"critic.loss_agg_mode"}, aggregation(t).value), aggregation(t));
  const OptimizerSettings critics = optimizer_below(t, "critic."), actors = optimizer_below(t, actor(""));
  compare(critics.kind, actors.kind);
  compare(critics.weight_decay, actors.weight_decay);
  compare(critics.max_norm, actors.max_norm);
  if (critics.has_unread_norm) assume_meant(t, critics.max_norm, "reads only optim.clip_grad");
  compare(critics.betas, actors.betas);
}

}  // namespace troupe::verl
