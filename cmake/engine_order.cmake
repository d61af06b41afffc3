# Fails if a file of engine/ includes a folder that lies above its own. Run it as a script: cmake -P.

set(order trajectory config import reward sources episodes tools gateway weights checkpoint rollout stages train schedule
  cluster plan memory inference monitor report)

set(engine ${CMAKE_CURRENT_LIST_DIR}/../engine)
file(GLOB_RECURSE files RELATIVE ${engine} ${engine}/*.cpp ${engine}/*.hpp)
foreach(file ${files})
  string(REGEX REPLACE "/.*" "" folder ${file})
  list(FIND order ${folder} level)
  if(level LESS 0)
    message(SEND_ERROR "engine/${file} is in no folder that ${CMAKE_CURRENT_LIST_FILE} lists")
  endif()
  file(STRINGS ${engine}/${file} includes REGEX "^#include (<troupe/engine/|\"\\.\\.)")
  foreach(include ${includes})
    string(REGEX REPLACE ".*(troupe/engine|\\.\\.)/([^/]*)/.*" "\\2" other ${include})
    list(FIND order ${other} other_level)
    if(other_level GREATER level)
      message(SEND_ERROR "engine/${file} includes ${other}/, which lies above ${folder}/: ${include}")
    endif()
  endforeach()
endforeach()
