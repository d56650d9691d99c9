// RUN: moe-opt %s --moe-fuse --split-input-file --verify-diagnostics

// expected-error @below {{expected a layer to take one ?xN tensor of bf16, f16 or f32 and to return one}}
func.func @no_result(%x: tensor<?x4xf32>) {
  return
}

// -----

// expected-error @below {{expected a layer to have a body of one block}}
func.func private @declared(tensor<?x4xf32>) -> tensor<?x4xf32>

// -----

func.func @foreign_op(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  // expected-error @below {{cannot stand in a layer, which holds moe ops}}
  %y = arith.negf %x : tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// -----

// expected-error @below {{expected a layer to compute its result, not to return its input}}
func.func @identity(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  return %x : tensor<?x4xf32>
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = replicated>} {
  func.func @share_meets_whole(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
    %share = moe.split %x : tensor<?x4xf32>
    // expected-error @below {{is given tokens from the wrong side of a moe.split or a moe.send}}
    %y = moe.map (%a = %x, %b = %share) : tensor<?x4xf32>, tensor<?x4xf32> -> tensor<?x4xf32> {
      moe.yield %a
    }
    return %y : tensor<?x4xf32>
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = replicated>} {
  func.func @returns_a_share(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
    %share = moe.split %x : tensor<?x4xf32>
    // expected-error @below {{is given tokens from the wrong side of a moe.split or a moe.send}}
    return %share : tensor<?x4xf32>
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = replicated>} {
  func.func @splits_twice(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
    %share = moe.split %x : tensor<?x4xf32>
    // expected-error @below {{is given tokens from the wrong side of a moe.split or a moe.send}}
    %y = moe.split %share : tensor<?x4xf32>
    return %y : tensor<?x4xf32>
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = replicated>} {
  func.func @reduces_a_share(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
    %share = moe.split %x : tensor<?x4xf32>
    // expected-error @below {{is given tokens from the wrong side of a moe.split or a moe.send}}
    %y = moe.all_reduce %share : tensor<?x4xf32>
    return %y : tensor<?x4xf32>
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = replicated>} {
  func.func @joins_the_whole(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
    // expected-error @below {{is given tokens from the wrong side of a moe.split or a moe.send}}
    %y = moe.join %x : tensor<?x4xf32>
    return %y : tensor<?x4xf32>
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @returns_what_arrives(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
    %ids, %weights = moe.route softmax %x top_k 2 : tensor<?x4xf32>
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    // expected-error @below {{is given tokens from the wrong side of a moe.split or a moe.send}}
    return %in#1 : tensor<?x4xf32>
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @own_weights_for_what_arrives(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
    %ids, %weights = moe.route softmax %x top_k 2 : tensor<?x4xf32>
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    %rows, %plan = moe.dispatch %in#1 by own %in#0 : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<2, 4xf32>
    // expected-error @below {{is given tokens from the wrong side of a moe.split or a moe.send}}
    %y = moe.combine %rows, %weights, %plan : !moe.rows<2, 4xf32>, tensor<?x2xf32> -> tensor<?x4xf32>
    return %y : tensor<?x4xf32>
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @replies_with_own_tokens(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
    %ids, %weights = moe.route softmax %x top_k 2 : tensor<?x4xf32>
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    %rows, %plan = moe.dispatch %x by own %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<2, 4xf32>
    %part = moe.combine %rows, %plan : !moe.rows<2, 4xf32> -> tensor<?x4xf32>
    // expected-error @below {{is given tokens from the wrong side of a moe.split or a moe.send}}
    %back = moe.reply %part, %trip : tensor<?x4xf32> -> !moe.rows<2, 4xf32>
    %y = moe.combine %back, %trip : !moe.rows<2, 4xf32> -> tensor<?x4xf32>
    return %y : tensor<?x4xf32>
  }
}

// -----

func.func @one_rank(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  // expected-error @below {{expected several ranks with replicated tokens}}
  %y = moe.all_reduce %x : tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @splits_split_tokens(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
    // expected-error @below {{expected several ranks with replicated tokens}}
    %share = moe.split %x : tensor<?x4xf32>
    %y = moe.join %share : tensor<?x4xf32>
    return %y : tensor<?x4xf32>
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  // expected-error @below {{expected at most one moe.send, with one moe.reply}}
  func.func @no_reply(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
    %ids, %weights = moe.route softmax %x top_k 2 : tensor<?x4xf32>
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    %y = moe.map (%a = %x) : tensor<?x4xf32> -> tensor<?x4xf32> {
      moe.yield %a
    }
    return %y : tensor<?x4xf32>
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  // expected-error @below {{expected at most one moe.send, with one moe.reply}}
  func.func @two_sends(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
    %ids, %weights = moe.route softmax %x top_k 2 : tensor<?x4xf32>
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    %rows, %plan = moe.dispatch %in#1 by own %in#0 : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<2, 4xf32>
    %part = moe.combine %rows, %plan : !moe.rows<2, 4xf32> -> tensor<?x4xf32>
    %back = moe.reply %part, %trip : tensor<?x4xf32> -> !moe.rows<2, 4xf32>
    %y = moe.combine %back, %trip : !moe.rows<2, 4xf32> -> tensor<?x4xf32>
    %trip2, %in2:2 = moe.send all_to_all %ids, %y slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    %rows2, %plan2 = moe.dispatch %in2#1 by own %in2#0 : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<2, 4xf32>
    %part2 = moe.combine %rows2, %plan2 : !moe.rows<2, 4xf32> -> tensor<?x4xf32>
    %back2 = moe.reply %part2, %trip2 : tensor<?x4xf32> -> !moe.rows<2, 4xf32>
    %y2 = moe.combine %back2, %trip2 : !moe.rows<2, 4xf32> -> tensor<?x4xf32>
    return %y2 : tensor<?x4xf32>
  }
}
