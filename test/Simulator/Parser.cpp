//===- Parser.cpp - From PTX text to instructions -------------------------===//

#include "Program.h"

#include <algorithm>
#include <cstdlib>

using namespace simulator;
using std::string;

constexpr size_t kNowhere = string::npos;

static std::vector<string> split(const string &text, const char *separators) {
  std::vector<string> words;
  for (size_t at = 0;
       (at = text.find_first_not_of(separators, at)) != kNowhere;) {
    size_t end = text.find_first_of(separators, at);
    words.push_back(text.substr(at, end - at));
    at = end;
  }
  return words;
}

bool Instruction::has(std::string_view part) const {
  return std::find(parts.begin(), parts.end(), part) != parts.end();
}

static void addType(const string &part, std::vector<Type> &types) {
  static const std::map<string, Type::Kind> kKinds{{"b", Type::Unsigned},
                                                   {"u", Type::Unsigned},
                                                   {"s", Type::Signed},
                                                   {"f", Type::Float},
                                                   {"bf", Type::BFloat}};
  size_t digits = part.find_first_of("0123456789");
  auto kind = kKinds.find(part.substr(0, digits));
  if (part == "pred")
    types.push_back({Type::Unsigned, 1});
  else if (part.rfind("e4m3", 0) == 0)
    types.push_back({Type::E4M3, 8, part != "e4m3"});
  else if (digits != kNowhere && kind != kKinds.end())
    types.push_back({kind->second,
                     static_cast<unsigned>(std::stoul(part.substr(digits))),
                     part.find("x2") != kNowhere});
}

static uint16_t findModifier(const string &part) {
  static const std::map<string, uint16_t> kModifiers{
      {"eq", Equal},
      {"ne", Less | Greater},
      {"lt", Less},
      {"le", Less | Equal},
      {"gt", Greater},
      {"ge", Greater | Equal},
      {"equ", Unordered | Equal},
      {"neu", Unordered | Less | Greater},
      {"ltu", Unordered | Less},
      {"leu", Unordered | Less | Equal},
      {"gtu", Unordered | Greater},
      {"geu", Unordered | Greater | Equal},
      {"num", Less | Equal | Greater},
      {"nan", Unordered},
      {"hi", HighHalf},
      {"NaN", KeepsNaN},
      {"rmi", RoundsDown},
      {"rpi", RoundsUp},
      {"param", InParameters},
      {"shared", InShared},
      {"shared::cta", InShared},
      {"shared::cluster", InCluster},
      {"relaxed", Relaxed},
      {"acquire", Acquire}};
  auto found = kModifiers.find(part);
  return found == kModifiers.end() ? 0 : found->second;
}

namespace {
class KernelParser {
public:
  explicit KernelParser(Kernel &kernel) : kernel(kernel) {}
  void parseHeader(const string &header);
  void parseBody(const string &body);

private:
  Operand parseOperand(const string &text);
  void parseOperands(const string &text, Instruction &instruction);
  void parseStatement(string text);

  Kernel &kernel;
  std::map<string, Operand> names{
      {"_", {Sink}},           {"%tid.x", {ThreadId}},
      {"%ctaid.x", {BlockId}}, {"%nctaid.x", {NumBlocks}},
      {"%clock", {Clock}},     {"shared_memory", {Zero, kSharedBase}}};
  /// Inline PTX reuses label names, but only ever jumps back.
  std::map<string, size_t> labels;
  std::vector<std::pair<size_t, string>> forwardJumps;
};
} // namespace

void KernelParser::parseHeader(const string &header) {
  std::vector<string> pieces = split(header, "()");
  kernel.name = split(pieces[0], " \t\n")[0];
  for (const string &parameter : split(pieces[1], ",")) {
    std::vector<string> words = split(parameter, " \t\n[]");
    bool isArray = parameter.find('[') != kNowhere;
    size_t bytes = std::stoul(isArray ? words.back() : words[1].substr(2));
    bytes /= isArray ? 1 : 8;
    names[words[words.size() - 1 - isArray]] = {Zero, kernel.parameterBytes};
    kernel.parameters.push_back({kernel.parameterBytes, bytes});
    kernel.parameterBytes += (bytes + 63) / 64 * 64;
  }
  if (size_t at = header.find(".maxntid"); at != kNowhere)
    kernel.maxThreads = std::stoul(header.substr(header.find(' ', at)));
  if (size_t at = header.find(".reqnctapercluster"); at != kNowhere)
    kernel.clusterSize = std::stoul(header.substr(header.find(' ', at)));
}

Operand KernelParser::parseOperand(const string &text) {
  Operand sum;
  for (const string &term : split(text, "+ \t\n")) {
    if (term.rfind("0f", 0) == 0) {
      sum.addend += std::stoul(term.substr(2), nullptr, 16);
    } else if (std::isdigit(term[0]) || term[0] == '-') {
      sum.addend += std::strtoull(term.c_str(), nullptr, 0);
    } else {
      auto [found, isNew] =
          names.try_emplace(term, Operand{kernel.numRegisters});
      if (isNew && term.find('.') != kNowhere)
        fault("unknown special register " + term);
      kernel.numRegisters += isNew;
      sum = {found->second.reg, sum.addend + found->second.addend};
    }
  }
  return sum;
}

void KernelParser::parseOperands(const string &text, Instruction &instruction) {
  int depth = 0;
  for (string piece : split(text, ",|")) {
    if (depth == 0)
      instruction.groups.emplace_back();
    for (char &c : piece) {
      int change = (c == '{' || c == '[') - (c == '}' || c == ']');
      depth += change;
      c = change ? ' ' : c;
    }
    instruction.groups.back().push_back(parseOperand(piece));
  }
}

void KernelParser::parseStatement(string text) {
  auto takeWord = [&] {
    text.erase(0, text.find_first_not_of(" \t\n{}"));
    string word = text.substr(0, text.find_first_of(" \t\n"));
    text.erase(0, word.size());
    return word;
  };
  Instruction instruction;
  string word = takeWord();
  for (; !word.empty() && word.back() == ':'; word = takeWord())
    labels[word.substr(0, word.size() - 1)] = kernel.code.size();
  if (word.empty() || word[0] == '.')
    return;
  if (word[0] == '@') {
    instruction.skipsIf = word[1] == '!';
    instruction.guard = parseOperand(word.substr(1 + instruction.skipsIf));
    word = takeWord();
  }
  instruction.text = word + text;
  instruction.parts = split(word, ".");
  for (const string &part : instruction.parts) {
    addType(part, instruction.types);
    instruction.modifiers |= findModifier(part);
  }

  if (instruction.parts[0] == "bra") {
    string label = takeWord();
    auto found = labels.find(label);
    if (found == labels.end())
      forwardJumps.emplace_back(kernel.code.size(), label);
    instruction.groups = {{{Zero, found == labels.end() ? 0 : found->second}}};
  } else {
    parseOperands(text, instruction);
  }
  for (auto find : {findControl, findAsynchronous, findWarpOperation,
                    findMemoryAccess, findArithmetic})
    if (!instruction.handler)
      instruction.handler = find(instruction);
  if (!instruction.handler)
    fault("unknown instruction " + instruction.text);
  kernel.commitsCopies |= word == "cp.async.commit_group";
  kernel.code.push_back(std::move(instruction));
}

void KernelParser::parseBody(const string &body) {
  for (const string &statement : split(body, ";"))
    parseStatement(statement);
  for (auto &[position, label] : forwardJumps)
    kernel.code[position].groups[0][0].addend = labels.at(label);
  for (Instruction &i : kernel.code)
    for (size_t n = 0; n < std::min(i.groups.size(), i.leaders.size()); ++n)
      i.leaders[n] = i.groups[n][0];
}

int simulator::findCapability(std::string_view ptx) {
  constexpr std::string_view kDirective = ".target sm_";
  size_t at = ptx.find(kDirective);
  if (at == kNowhere)
    fault("PTX without a target");
  return std::stoi(string(ptx.substr(at + kDirective.size(), 3)));
}

bool simulator::isForOneCapability(std::string_view ptx) {
  return ptx.find(".target sm_" + std::to_string(findCapability(ptx)) + "a") !=
         kNowhere;
}

Program simulator::parse(const string &ptx) {
  string text;
  for (const string &line : split(ptx, "\n"))
    text += line.substr(0, line.find("//")) + '\n';

  const string entry = ".visible .entry";
  Program program;
  for (size_t at = text.find(entry); at != kNowhere;) {
    size_t header = at + entry.size();
    size_t body = text.find('{', header);
    at = text.find(entry, body);
    Kernel kernel;
    KernelParser parser(kernel);
    parser.parseHeader(text.substr(header, body - header));
    parser.parseBody(text.substr(body, at - body));
    program[kernel.name] = std::move(kernel);
  }
  return program;
}
