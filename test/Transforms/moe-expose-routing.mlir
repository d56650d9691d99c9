// RUN: moe-opt %s --moe-expose-routing | FileCheck %s --check-prefix=SAME --implicit-check-not=moe.name
// SAME: func.func @layer(%{{[^,]+}}) -> tensor<?x8xf32> {

// Results are added in the order asked for.
// RUN: moe-opt %s --moe-expose-routing="outputs=topk_weights,router_logits,topk_ids" \
// RUN:   | FileCheck %s --check-prefix=OUT
// OUT:      -> (tensor<?x8xf32>, tensor<?x2xf32> {moe.name = "topk_weights"},
// OUT-SAME:     tensor<?x4xf32> {moe.name = "router_logits"}, tensor<?x2xi32> {moe.name = "topk_ids"})
// OUT:      %[[LOGITS:.+]] = moe.linear
// OUT:      %[[IDS:.+]], %[[W:.+]] = moe.route
// OUT:      %[[Y:.+]] = moe.combine
// OUT:      return %[[Y]], %[[W]], %[[LOGITS]], %[[IDS]] :

// Given ids are still weighted by the router, and may be results too.
// RUN: moe-opt %s --moe-expose-routing="give-ids outputs=topk_ids" | FileCheck %s --check-prefix=GIVE
// GIVE: , %[[GIVEN:.+]]: tensor<?x2xi32> {moe.name = "topk_ids"})
// GIVE: %[[IDS:.+]], %[[W:.+]] = moe.route softmax %{{.+}} top_k 2 normalize given %[[GIVEN]] :
// GIVE: moe.dispatch %{{.+}} by %[[IDS]]
// GIVE: %[[Y:.+]] = moe.combine %{{.+}}, %[[W]],
// GIVE: return %[[Y]], %[[IDS]] :

// With the weights given too, the router stays only if its logits are a result.
// RUN: moe-opt %s --moe-expose-routing="give-ids give-weights" \
// RUN:   | FileCheck %s --check-prefix=BOTH --implicit-check-not=moe.route --implicit-check-not=moe.linear
// RUN: moe-opt %s --moe-expose-routing="give-ids give-weights outputs=router_logits" \
// RUN:   | FileCheck %s --check-prefixes=BOTH,KEPT --implicit-check-not=moe.route
// BOTH:      , %[[IDS:.+]]: tensor<?x2xi32> {moe.name = "topk_ids"},
// BOTH-SAME:   %[[W:.+]]: tensor<?x2xf32> {moe.name = "topk_weights"})
// KEPT:      moe.linear
// BOTH:      moe.dispatch %{{.+}} by %[[IDS]]
// BOTH:      moe.combine %{{.+}}, %[[W]],

// RUN: not moe-opt %S/../Tools/Inputs/version-1.mlir --moe-expose-routing=give-ids 2>&1 \
// RUN:   | FileCheck %s --check-prefix=ONE
// ONE: error: expected one moe.route, to expose its routing

// RUN: not moe-opt %s --moe-expose-routing=give-weights 2>&1 | FileCheck %s --check-prefix=ALONE
// ALONE: error: expected ids to be given with weights

// RUN: not moe-opt %s --moe-expose-routing=outputs=scores 2>&1 \
// RUN:   | FileCheck %s --check-prefix=NAME -DNAME=scores
// RUN: not moe-opt %s --moe-expose-routing="give-ids give-weights outputs=topk_ids" 2>&1 \
// RUN:   | FileCheck %s --check-prefix=NAME -DNAME=topk_ids
// NAME: error: cannot output '[[NAME]]': expected router_logits, or topk_ids or topk_weights unless both are given

// RUN: not moe-opt %s --moe-expose-routing=outputs=topk_ids,topk_ids 2>&1 | FileCheck %s --check-prefix=TWICE
// TWICE: error: expected a layer to compute each result, not to return its input or one value twice

// RUN: not moe-opt %s --moe-expose-routing=give-ids --moe-expose-routing=give-ids 2>&1 \
// RUN:   | FileCheck %s --check-prefix=AGAIN
// AGAIN: error: expected each further argument and result to have a moe.name of its own

!tokens = tensor<?x8xf32>
!rows = !moe.rows<4, 8xf32>

moe.weight @router : tensor<4x8xf32>

func.func @layer(%x: !tokens) -> !tokens {
  %logits = moe.linear %x, @router : !tokens -> tensor<?x4xf32>
  %ids, %weights = moe.route softmax %logits top_k 2 normalize : tensor<?x4xf32>
  %rows, %plan = moe.dispatch %x by %ids : !tokens, tensor<?x2xi32> -> !rows
  %y = moe.combine %rows, %weights, %plan : !rows, tensor<?x2xf32> -> !tokens
  return %y : !tokens
}
