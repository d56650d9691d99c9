//===- OwnCodeOnly.cpp - Keeps clang-tidy out of system headers -----------===//
//
// clang-tidy reports nothing in system headers, yet several checks walk them,
// and so load all of the precompiled header: nine tenths of the time that a
// file takes. This plugin limits every walk to the declarations outside them,
// as clangd does. A check still follows a use to any declaration.
//
//===----------------------------------------------------------------------===//

#include "clang/AST/ASTConsumer.h"
#include "clang/AST/ASTContext.h"
#include "clang/Basic/SourceManager.h"
#include "clang/Frontend/FrontendPluginRegistry.h"

using namespace clang;

namespace {

class ScopeSetter : public ASTConsumer {
  void HandleTranslationUnit(ASTContext &context) override {
    std::vector<Decl *> own;
    // Our own part of the precompiled header is checked by itself.
    for (Decl *decl : context.getTranslationUnitDecl()->noload_decls())
      if (decl->getLocation().isValid() &&
          !context.getSourceManager().isInSystemHeader(decl->getLocation()))
        own.push_back(decl);
    context.setTraversalScope(own);
  }
};

class OwnCodeOnly : public PluginASTAction {
  std::unique_ptr<ASTConsumer> CreateASTConsumer(CompilerInstance &,
                                                 StringRef) override {
    return std::make_unique<ScopeSetter>();
  }
  bool ParseArgs(const CompilerInstance &,
                 const std::vector<std::string> &) override {
    return true;
  }
  ActionType getActionType() override { return AddBeforeMainAction; }
};

const FrontendPluginRegistry::Add<OwnCodeOnly>
    kRegistration("own-code-only", "skips system headers");

} // namespace
